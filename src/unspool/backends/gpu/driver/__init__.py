"""Running a manifest on a device. Start at `backend`.

executable, host, launches    a call, its steps, and each launch
tapes, state                  room for history; failures and printed output
arrays, pool                  device memory
"""
