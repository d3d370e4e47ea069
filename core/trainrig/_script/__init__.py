"""Makes the stock Trainers of a user's own script resumable.

`program.py` is `engine run`, and `attaching.py` has `attach` and `enable`. Both lead to a `ScriptRun`, which imports
torch only at its first fit. That opens a `Session` on the run folder, and each fit is then a `Stage`, which a
`ScriptFit` resumes, and has its `Saver` save.
"""
