"""`engine verify`: shows on the user's own config whether a resume is exact, and if not, why."""
