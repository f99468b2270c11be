"""Names the files in a project folder."""

JOB, MODEL, PREDICTIONS, SUMMARY, REPORT = "job.toml", "model.dimly", "predictions.csv", "summary.json", "report.html"
METHODS, CHECKS, ESTIMATES = "methods.md", "checks.csv", ("estimates.csv", "estimates.html")
COMPARISON, TO_VOTE, CLASSES = "comparison.json", "to_vote.csv", "classes.csv"
# Two subfolders: the predictions of a fit on Parquet files, and backups of edited files that dimly has replaced.
PARQUET_PREDICTIONS, EARLIER = "predictions", "earlier"
# The subfolder with the fine-tuned model, in Hugging Face format.
TRANSFORMER = "transformer"
# The result files. Each run replaces them all together, and removes any that it does not produce.
RESULTS = (
    *(PREDICTIONS, MODEL, SUMMARY, REPORT, "review.csv", "rules.csv"),
    *("uncovered.csv", "districts.csv", "annotators.csv", METHODS, CHECKS, COMPARISON),
)
# The column that is added to estimates.csv when a later fit has different inputs.
OUTDATED_ESTIMATES = "out_of_date"
