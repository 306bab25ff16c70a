def varied(completion_ids):
    return [sum(ids) % 11 / 10 for ids in completion_ids]
