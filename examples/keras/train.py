"""Classifies scikit-learn's digits with Keras. One callback gives Shoal its curves and its progress."""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shoal

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=100)
args = parser.parse_args()

keras.utils.set_random_seed(0)
pixels, digits = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(pixels / 16, digits, random_state=0)

model = keras.Sequential(
    [keras.Input([64]), keras.layers.Dense(args.width, activation="relu"), keras.layers.Dense(10)]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(args.lr), loss, metrics=["accuracy"])

Path("output").mkdir(exist_ok=True)
# A stop rule or a search can end the script after any report, so it saves first.
save = keras.callbacks.ModelCheckpoint("output/model.keras")
report = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: shoal.report(step=epoch + 1, total_steps=args.epochs, **logs)
)
model.fit(
    x_train, y_train, epochs=args.epochs, validation_data=(x_val, y_val), callbacks=[save, report], verbose=2
)
