"""The files in a run's folder: their names, their formats, and how they are read and written.

folder.py names the files, and claim.py locks the folder for one job. summary.py, memory.py, history.py,
snapshot.py and budget.py each define one file's records, whose field names are its JSON keys. files.py writes
and reads the JSON, and schema.py checks it against those records. metrics.py and logs.py append while a run
trains. Nothing here imports torch.
"""
