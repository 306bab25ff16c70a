"""What each token is in a row with latent visual reasoning."""

from enum import IntEnum

SLOT_TOKEN, START_TOKEN, END_TOKEN = "<abs_vis_token_pad>", "<abs_vis_token>", "</abs_vis_token>"
OPEN_TOKEN, CLOSE_TOKEN = "<observation>", "</observation>"
MARKUP = (SLOT_TOKEN, START_TOKEN, END_TOKEN, OPEN_TOKEN, CLOSE_TOKEN)  # in the order in which they are added


class Role(IntEnum):
    PROMPT = 0  # text before the first assistant turn's marker
    TEXT = 1  # any other text, from that marker on
    QUESTION_PATCH = 2
    QUESTION_FRAME = 3  # an image's other tokens: its delimiters, and any markers between its tiles
    AUXILIARY_PATCH = 4
    AUXILIARY_FRAME = 5
    START = 6
    SLOT = 7
    END = 8
    OPEN = 9  # an observation's tags, and its content
    OBSERVATION = 10
    CLOSE = 11
