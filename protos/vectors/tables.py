"""Vectors on a mixed table: how a row becomes a vector."""

import math
import unicodedata
from itertools import pairwise


def weights(column, cell):
    knots, categories = column.get("knots"), column.get("categories")
    number = None if isinstance(cell, str) else cell
    if not knots:
        text = cell if number is None else f"{number:g}"
        text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        return [*(float(text == name) for name in categories), float(text not in categories)]
    slots = [0.0] * (len(knots) + 1)
    if number is None:
        slots[-1] = 1.0
        return slots
    number = min(max(number, knots[0]), knots[-1])
    at, (low, high) = next(each for each in enumerate(pairwise(knots)) if number <= each[1][1])
    slots[at : at + 2] = (high - number) / (high - low), (number - low) / (high - low)
    return slots


def tables():
    columns = [
        {"name": "age", "knots": [0, 10, 30]},
        {"name": "grade", "categories": ["", "a", "part time", "3"]},
    ]
    rows = {
        "between two knots": [4, "A"],
        "on a knot": [10, "a"],
        "below the knots": [-5, ""],
        "above the knots": [99.5, "b"],
        "empty cells": ["", ""],
        "a word among numbers": ["unknown", " Part  TIME "],
        "a number as a category": [25, 3.0],
        "full-width letters": [0, "\uff21"],
    }

    def vector(row):
        slots = [
            w / math.sqrt(len(row))
            for pair in zip(columns, row, strict=True)
            for w in weights(*pair)
        ]
        rest = math.sqrt(max(round(1 - sum(each**2 for each in slots), 12), 0))
        return [round(each, 9) for each in (*slots, rest)]

    cases = [{"name": name, "row": row, "vector": vector(row)} for name, row in rows.items()]
    return {"columns": columns, "cases": cases}
