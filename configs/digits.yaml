# What `tf1train demo` trains: tf1train local --workers 2 --ps 1 -- --config configs/digits.yaml
model: mnist
train_data: out/demo/train.tfrecords
eval_data: out/demo/test.tfrecords
job_dir: out/demo/job
train_steps: 600
batch_size: 50
learning_rate: 0.003
sync_replicas: true
