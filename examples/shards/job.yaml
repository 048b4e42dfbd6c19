# Write the shards where every node can read them, and submit the job:
#   python examples/shards/write_shards.py /tmp/digits parquet    # or tar
#   shoal submit examples/shards/job.yaml --wait
# Or read them from S3, with the AWS_ variables in the job's environment:
#   aws s3 sync /tmp/digits s3://datasets/digits
#   shoal submit examples/shards/job.yaml --set params.data=s3://datasets/digits --wait
name: shards
command: python train.py
params: {data: /tmp/digits}
workers: {min: 1, max: 2}
