"""Scheduling: how each loop runs. Start at `choices`; the others answer its questions.

facts, costs             cached analyses, and the cost model
flatten                  merging short rows into one axis, before anything is chosen
touched_rows             which rows of a new grid its kernels reach
independence, packing    which inner loops can run across lanes, or be packed
walks                    which inner loops walk a tree, and can run as packets
coalescing               which gathers and scatters can be made together
sharing                  which arrays need privatisation
"""
