"""The smallest run that writes every kind of file, and a name for its folders."""

ODD = "a [1]*?%41#2 é"  # Hard on globs, URLs and shells.
CONFIG = """
[data]
dense = [{ columns = ["price"] }]
categorical = [{ columns = ["word"] }, { columns = ["key"], encoding = "raw" }]
eval_fraction = 0.25
[embeddings]
dim = 2
kernel = "xla"
[model]
bottom = [2]
top = [1]
[train]
batch_size = 8
steps = 2
log_every = 1
[checkpoint]
every = 1
keep = 1
"""
ROWS = "label,price,word,key\n"
ROWS += "".join(f"{i % 3 % 2},{i / 9},w{i % 5},k{i % 7}\n" for i in range(32))
