"""CVAE-Cache, Plan-CVAE and their recurrent baselines."""
