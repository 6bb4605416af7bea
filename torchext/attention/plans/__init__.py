"""From a GPU and a problem to launches. Pure: it touches no device and no data.

Each parameter here mirrors a struct in csrc/, member by member.
"""
