"""Implements the commands on a project folder. No other package writes into such a folder.

Start reading at `project.py`.
"""
