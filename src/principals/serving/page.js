// Whatever comes from a file or from the service is written with textContent, so it stays text.
const element = (id) => document.getElementById(id);
const figure = (value) => Number(value.toPrecision(4));
let latest = 0; // an answer about an earlier picture is not shown

async function ask(address, body) {
  const token = element("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(address, { method: body ? "POST" : "GET", headers, body });
  if (response.status === 401) {
    element("login").hidden = false;
    throw new Error("enter the service's token above");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

function show(kind, text, details = []) {
  element("verdict").className = kind;
  element("verdict").textContent = text;
  element("details").replaceChildren();
  for (const [name, value] of details) {
    const row = element("details").insertRow();
    row.appendChild(document.createElement("th")).textContent = name;
    row.insertCell().textContent = value;
  }
}

function detailsOf(file, row) {
  const details = [["File", file.name], ["Score", figure(row.score)], ["Threshold", figure(row.threshold)]];
  if ("certified" in row) {
    details.push(["Under attack", row.certified ? "The verdict cannot change" : "The verdict may change"]);
  }
  for (const [at, { box, area, score }] of (row.regions ?? []).entries()) {
    const place = `x ${box[0]} to ${box[2]}, y ${box[1]} to ${box[3]}`;
    details.push([`Region ${at + 1}`, `${place}; ${area} pixels; score ${figure(score)}`]);
  }
  return details;
}

async function judge(file) {
  if (!file) return;
  const turn = ++latest;
  const overlay = element("overlay");
  overlay.hidden = true;
  show("", "Judging…");
  try {
    const row = await (await ask("score", file)).json();
    if (turn !== latest) return;
    const text = row.anomalous ? `Anomalous: ${row.reason}` : "Normal";
    show(row.anomalous ? "anomalous" : "normal", text, detailsOf(file, row));
    const picture = await (await ask("overlay", file)).blob();
    if (turn !== latest) return;
    URL.revokeObjectURL(overlay.src);
    overlay.src = URL.createObjectURL(picture);
    overlay.hidden = false;
  } catch (error) {
    if (turn === latest) show("error", `No verdict: ${error.message}`, [["File", file.name]]);
  }
}

async function describe() {
  try {
    const { summary, threshold } = await (await ask("model")).json();
    element("about").textContent = `Model: ${summary.method}, threshold ${figure(threshold)}.`;
  } catch (error) {
    element("about").textContent = `No model is shown: ${error.message}.`;
  }
}

element("token").addEventListener("change", describe);
element("file").addEventListener("change", ({ target }) => {
  judge(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", name === "dragover");
    if (name !== "drop") return;
    const { files } = event.dataTransfer;
    if (files.length > 1) show("error", "No verdict: drop one picture at a time");
    else judge(files[0]);
  });
}
describe();
