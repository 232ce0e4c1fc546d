"""What can be done with a state of any kind: starting, evolving and measuring it. No files and no terminals."""
