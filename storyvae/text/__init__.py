"""Words: tokens, vocabularies and readable text. No JAX."""
