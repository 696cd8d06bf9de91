"""Config files. An installed package holds them as `storyvae.configs`."""
