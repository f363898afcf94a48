"""Shows a run to people.

assembly.py builds one `RunRecord` from the ranks' snapshots or a run's folder. tables.py, wording.py and
charts.py make the pieces that text.py and html.py lay out, and compare.py sets several runs
side by side. None of these imports torch. During a run, writer.py writes the folder's files, and progress.py
draws the progress bar.
"""
