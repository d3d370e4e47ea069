"""What several ranks need beyond a strategy: their place, and evaluation on shares that differ in length."""
