"""How many tokens an answer may have in each kind of evaluation, unless the user says."""

EVAL_ANSWER_TOKENS, TASK_ANSWER_TOKENS, ROW_ANSWER_TOKENS = 96, 40, 128
