// Listens on the document, once, because JupyterLab may run this before the list is attached, and again for each run.
if (!window.evalkitFiltersCases) {
  window.evalkitFiltersCases = true;

  const filter = (list) => {
    const words = list.querySelector("input").value.toLowerCase().split(/\s+/);
    const group = list.querySelector("[aria-pressed=true]").value;
    for (const row of list.querySelectorAll(".ek-case")) {
      row.searchText ??= row.textContent.toLowerCase();
      row.hidden = !(row.dataset.groups.includes(group) && words.every((word) => row.searchText.includes(word)));
    }
    list.querySelector(".ek-none").hidden = list.querySelector(".ek-case:not([hidden])") !== null;
  };

  document.addEventListener("input", ({ target }) => {
    if (target.matches(".ek-tools input")) filter(target.closest(".ek-cases"));
  });

  document.addEventListener("click", ({ target }) => {
    const pressed = target.closest(".ek-tools button");
    if (!pressed) return;
    for (const button of pressed.parentElement.children) button.setAttribute("aria-pressed", button === pressed);
    filter(pressed.closest(".ek-cases"));
  });
}
