"""Shows a run to people.

assembly.py builds one `RunRecord` from the ranks' snapshots or a run's folder. tables.py, wording.py and
charts.py make the pieces that terminal.py, html.py and exports.py lay out, and compare.py sets several runs
side by side. None of these imports torch. During a run, writer.py writes the folder's files, and progress.py
draws the progress bar.
"""
