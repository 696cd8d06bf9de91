"""Parts that any family can use. One that is switched off has no weights."""
