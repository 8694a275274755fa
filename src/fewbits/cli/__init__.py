"""The `fewbits` command. Modules here import torch only once a command needs it."""
