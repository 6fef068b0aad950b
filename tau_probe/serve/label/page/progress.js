// How far the work has come, and whether more labels would help.
import { $, counted, element, number, percent } from "./dom.js";
import { model } from "./model.js";

const TRENDS = {
  early: "Too early to tell whether more labels will help.",
  rising: "Still rising: more labels should help.",
  level: "Level: more labels are likely to help little.",
};

export function drawProgress() {
  const { kind, labels, table, progress: { total, left, skipped } } = model.state;
  const done = total - left - skipped, verb = kind === "loop" ? "labelled" : "reviewed";
  $("progress").textContent = `${number(done)} of ${number(total)} ${verb}` + (skipped ? `, ${number(skipped)} skipped` : "");
  $("saved").textContent = $("saved").title = `${counted(labels, "label")} saved in ${table}`;
  $("bar-done").style.width = `${total ? (100 * done) / total : 100}%`;
  $("bar-skipped").style.width = `${total ? (100 * skipped) / total : 0}%`;
  $("stopping").hidden = kind !== "loop";
}

export function drawEstimate() {
  const { estimate } = model;
  $("accuracy").textContent = estimate ? percent(estimate.value) : "";
  $("interval").textContent = estimate ? `${percent(estimate.low)} to ${percent(estimate.high)}, at ${counted(estimate.labels, "label")}` : "";
  $("trend").textContent = estimate ? (TRENDS[estimate.trend] ?? "") : "Too early to tell. It takes a round of labels in two or more classes.";
  const hasCurve = estimate?.curve.length > 1;
  $("advice").textContent = hasCurve ? "By number of labels, with the 95% interval. Classes with no label yet are not counted." : "";
  $("curve").replaceChildren(...(hasCurve ? curveOf(estimate) : []));
}

function curveOf({ curve, band, labels }) {
  const bottom = Math.min(...band.map(([low]) => low)) - 0.02, first = curve[0][0];
  const x = (count) => 20 + (240 * (count - first)) / (labels - first), y = (value) => 110 - (94 * (value - bottom)) / (1 - bottom);
  const line = (valueAt) => curve.map(([count], place) => `${x(count)},${y(valueAt(place))}`);
  return [
    element("polygon", { points: [...line((place) => band[place][0]), ...line((place) => band[place][1]).reverse()].join(" ") }),
    element("polyline", { points: line((place) => curve[place][1]).join(" ") }),
    ...curve.flatMap(([count, value]) => [
      element("circle", { cx: x(count), cy: y(value), r: 3 }),
      element("text", { x: x(count), y: y(value) - 7 }, percent(value)),
      element("text", { x: x(count), y: 126 }, number(count)),
    ]),
  ];
}
