"""A seeded run of pods and faults on real kubelets, and an observer that judges its evidence."""
