for (const data of document.querySelectorAll("main > figure > script")) {
  Plotly.newPlot(data.parentElement.appendChild(document.createElement("div")), JSON.parse(data.textContent));
}
