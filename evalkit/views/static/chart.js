// The browser's half of widgets/chart.py.
const shared = (globalThis.evalkitCharts ??= {});
shared.plotly ??= new Promise((resolve) => (shared.provide = resolve));

function load(source) {
  const module = { exports: {} };
  new Function("module", source)(module);
  shared.provide(module.exports);
  shared.provide = null;
}

function render({ model, el }) {
  if (shared.provide && model.get("plotly")) load(model.get("plotly"));
  const plot = el.appendChild(document.createElement("div"));
  const draw = async () => {
    const Plotly = await shared.plotly;
    // plotly writes into what it is given.
    const { data, layout } = structuredClone(model.get("figure"));
    if (el.clientWidth) Plotly.react(plot, data, { ...layout, width: el.clientWidth }, model.get("figure_config"));
  };
  const size = new ResizeObserver(draw);
  size.observe(el);
  model.on("change:figure", draw);
  return async () => {
    size.disconnect();
    (await shared.plotly).purge(plot);
  };
}

export default { render };
