"""The commands. absl flags live only here."""
