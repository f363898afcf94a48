"""The files in a run's folder: their names, their formats, and how they are read and written.

folder.py names, reads and writes the files, and claim.py locks the folder for one job. summary.py and
memory.py define the files' records, whose field names are the JSON keys, and schema.py checks JSON against
them. metrics.py appends while a run trains. Nothing here imports torch.
"""
