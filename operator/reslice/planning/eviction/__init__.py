"""Opens a place for a waiting pod by evicting others. Start at `evictor.py`.

A *set* is the pods, or *victims*, that go for one waiting pod.
"""
