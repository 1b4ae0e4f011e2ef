"""What a study returns, its stored formats and its views."""
