"""Ranking tools and abilities by text. It knows nothing of callers: it is told which entries one may see."""
