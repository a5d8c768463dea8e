// One figure at a time, so that the page stays responsive while they are drawn.
(async () => {
  for (const data of document.querySelectorAll("main > figure > script")) {
    await Plotly.newPlot(data.parentElement.appendChild(document.createElement("div")), JSON.parse(data.textContent));
    await new Promise((resolve) => setTimeout(resolve));
  }
})();
