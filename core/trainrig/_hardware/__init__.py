"""Decides where a run goes and which rank this process is. Imports torch only when it must."""
