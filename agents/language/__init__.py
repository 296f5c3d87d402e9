"""Language models as players and as learners: any task, as a conversation."""
