"""How a gang's entry is served: all of its pods, or none. `demand/gangs.py` says which they are.

placing.py   Reserves a place for each pod
waiting.py   Holds space for each, or evicts for all
clearing.py  Finds those places, and the pods in their way
"""
