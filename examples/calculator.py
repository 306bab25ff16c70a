"""A calculator as a tool. It walks the expression's syntax tree, so nothing that the model writes is run as code."""

import ast
import operator

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> float:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets, such as "(3 + 4) * 5".
    """
    return _value(ast.parse(str(expression).strip(), mode="eval").body)


def _value(node):
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("Use only numbers, + - * / and brackets.")  # which the model is told


def brevity(completions):
    """A reward that falls with the length of the last message."""
    return [-len(messages[-1]["content"]) / 100 for messages in completions]
