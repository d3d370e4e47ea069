"""`engine verify`: short runs, unbroken and interrupted, and their comparison."""
