"""Policy-gradient methods: sample or read replies, score them, estimate advantages, and update."""
