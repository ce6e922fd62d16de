"""Formats results as rows of the manual's tables."""


def table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"
