// The browser's half of `panel` in integrations/jupyter/widgets.py: what a panel needs in order to be safe under real hands.
const PATIENCE_MS = 4000;

function render({ model, el }) {
  el.innerHTML = model.get("value");
  const ended = new AbortController();
  const answers = [];
  let hasTyped = false;

  const panel = () => el.closest(".ek-panel");
  const listen = (type, handle) => {
    const inPanel = (event) => panel()?.contains(event.target) && handle(event);
    window.addEventListener(type, inPanel, { capture: true, signal: ended.signal });
  };

  // The kernel takes messages in order, so once it answers this one it has dealt with all before it.
  const caughtUp = async () => {
    const late = setTimeout(() => panel()?.classList.add("ek-unanswered"), PATIENCE_MS);
    await new Promise((resolve) => {
      answers.push(resolve);
      model.send({});
    });
    clearTimeout(late);
    panel()?.classList.remove("ek-unanswered");
  };
  model.on("msg:custom", () => answers.shift()?.());

  // ipywidgets holds back keystrokes while the kernel is busy. A click must not overtake them.
  const afterTyping = async (event, repeat) => {
    event.stopPropagation();
    await caughtUp();
    hasTyped = false;
    repeat();
  };
  listen("input", ({ target }) => (hasTyped ||= target.matches("input, textarea")));
  listen("change", (event) => {
    const { target, target: { selectedIndex } } = event;
    if (!hasTyped || !target.matches("select")) return;
    afterTyping(event, () => Object.assign(target, { selectedIndex }).dispatchEvent(new Event("change", event)));
  });

  // A double click is one press, and so is a second click before the first has had its effect.
  listen("click", async (event) => {
    const button = event.target.closest(".widget-button");
    if (!button) return;
    if (button.ariaBusy || (event.detail > 1 && !button.matches(".ek-repeats"))) return event.stopPropagation();
    button.ariaBusy = "true";
    if (hasTyped) return afterTyping(event, () => Object.assign(button, { ariaBusy: null }).click());
    await new Promise((resolve) => setTimeout(resolve));
    await caughtUp();
    button.ariaBusy = null;
  });

  listen("keydown", (event) => {
    // Otherwise JupyterLab takes the arrow keys of a list, and "x" cuts the cell.
    const isForJupyter = event.ctrlKey || event.metaKey || event.key === "Escape";
    event.target.toggleAttribute("data-lm-suppress-shortcuts", !isForJupyter);
    if (event.repeat && event.key === "Enter" && event.target.matches("button")) event.preventDefault();
  });

  return () => ended.abort();
}

export default { render };
