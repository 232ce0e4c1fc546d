"""Reading what users type: YAML text, numbers, names and sizes, with messages that say what to change."""
