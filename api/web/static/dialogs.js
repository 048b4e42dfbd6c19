// A dialog that is closed forgets what was typed into it, so that it next opens with the values in force.

document.addEventListener(
  "beforetoggle",
  ({ target, newState }) => {
    if (newState === "closed" && target.matches("form.dialog")) target.reset();
  },
  { capture: true }, // The event does not bubble.
);
