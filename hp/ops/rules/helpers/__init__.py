"""What the rules of several families share. Nothing here enters a rule in the table."""
