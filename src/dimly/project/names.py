"""The names of a folder's files."""

JOB, MODEL, PREDICTIONS, SUMMARY, REPORT = "job.toml", "model.dimly", "predictions.csv", "summary.json", "report.html"
METHODS, CHECKS, ESTIMATES = "methods.md", "checks.csv", ("estimates.csv", "estimates.html")
COMPARISON, TO_VOTE, CLASSES = "comparison.json", "to_vote.csv", "classes.csv"
# The predictions for a folder of Parquet files, and the folder for what a person wrote and dimly has replaced.
PARQUET_PREDICTIONS, EARLIER = "predictions", "earlier"
# The tuned model, as a Hugging Face folder.
TRANSFORMER = "transformer"
# Each run replaces all of these together, or removes those that it does not make.
RESULTS = (
    *(PREDICTIONS, MODEL, SUMMARY, REPORT, "review.csv", "rules.csv"),
    *("uncovered.csv", "districts.csv", "annotators.csv", METHODS, CHECKS, COMPARISON),
)
# The column that estimates.csv gains once a later fit has other inputs.
OUTDATED_ESTIMATES = "out_of_date"
