// Adds and removes the rows of a search's variables. The server reads them in the order in which they are sent.

const rows = document.getElementById("variables");
let highest = Math.max(...[...rows.querySelectorAll("input")].map(({ name }) => Number(name.split(".")[1])));

function addRow() {
  const row = rows.lastElementChild.cloneNode(true);
  highest += 1;
  for (const fault of row.querySelectorAll(".fault")) fault.remove();
  for (const element of row.querySelectorAll("*")) {
    for (const name of ["id", "name", "for", "aria-describedby"].filter((one) => element.hasAttribute(one))) {
      element.setAttribute(name, element.getAttribute(name).replace(/\d+/, highest));
    }
    for (const name of ["aria-invalid", "autofocus", "selected"]) element.removeAttribute(name);
  }
  for (const input of row.querySelectorAll("input")) input.value = "";
  rows.append(row);
  row.querySelector("input").focus();
}

document.getElementById("add-variable").addEventListener("click", addRow);
rows.addEventListener("click", ({ target }) => target.closest("button")?.closest(".variable").remove());
