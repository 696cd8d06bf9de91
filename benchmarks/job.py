"""The work that storyvae and its peers are all given."""

BATCH, SENTENCES, WORDS = 80, 5, 12  # As the baseline has them.
PRETRAINED_BATCH, PRETRAINED_TRAIN_BATCH, TEMPERATURE = 32, 8, 0.5
