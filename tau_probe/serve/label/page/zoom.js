// Zoom and pan. Pictures side by side move together, so that the same detail can be compared.
import { $ } from "./dom.js";

const FULL_SIDE = 16384; // the most that the server sends
const STEP = 1.6, DOUBLE_CLICK = 3, WHEEL = 0.002;
const MAGNIFICATION = 8; // screen pixels for one of the picture's, at most

let scale = 1, x = 0, y = 0; // The offsets are in widths and heights of a pane.
const pointers = new Map();
const pictures = () => [...$("stage").querySelectorAll(".pane img")];
const clamped = (value, low, high) => Math.min(Math.max(value, low), high);
// Screen pixels for one of the picture's, when all of it shows.
const fitted = (picture) => Math.min(picture.clientWidth / picture.naturalWidth, picture.clientHeight / picture.naturalHeight);

export const isZoomed = () => scale > 1;
export const zoomIn = () => zoom(STEP);
export const zoomOut = () => zoom(1 / STEP);

export function fit() {
  scale = 1;
  pan(0, 0);
}

function zoom(factor, [across, down] = [0.5, 0.5]) {
  const most = Math.max(DOUBLE_CLICK, ...pictures().map((picture) => MAGNIFICATION / fitted(picture)));
  const growth = clamped(scale * factor, 1, most) / scale;
  scale *= growth;
  pan((x - across) * (growth - 1), (y - down) * (growth - 1));
  if (isZoomed()) pictures().forEach(loadInFull);
}

function pan(across, down) {
  [x, y] = [x + across, y + down].map((offset) => clamped(offset, 1 - scale, 0));
  $("stage").classList.toggle("zoomed", isZoomed());
  for (const picture of pictures()) {
    picture.style.transform = `translate(${100 * x}%, ${100 * y}%) scale(${scale})`;
    picture.classList.toggle("pixels", isZoomed() && scale * fitted(picture) > MAGNIFICATION / 2);
  }
}

async function loadInFull(picture) {
  if (picture.dataset.full) return;
  picture.dataset.full = true;
  const full = Object.assign(new Image(), { src: `${picture.src}?side=${FULL_SIDE}` });
  await full.decode().then(() => (picture.src = full.src), () => {}); // The smaller one stays.
}

function within(pane, { clientX, clientY }) {
  const { left, top, width, height } = pane.getBoundingClientRect();
  return [(clientX - left) / width, (clientY - top) / height];
}

function onPanes(type, handle) {
  $("stage").addEventListener(type, (event) => {
    const pane = event.target.closest(".pane");
    if (pane) handle(event, pane);
  }, { passive: false });
}

onPanes("wheel", (event, pane) => {
  const scrolls = $("stage").scrollHeight > $("stage").clientHeight;
  if (scrolls && !event.ctrlKey && !isZoomed()) return;
  event.preventDefault();
  zoom(Math.exp(-WHEEL * event.deltaY), within(pane, event));
});
onPanes("dblclick", (event, pane) => (isZoomed() ? fit() : zoom(DOUBLE_CLICK, within(pane, event))));
onPanes("pointerdown", (event, pane) => {
  pane.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
});
onPanes("pointermove", (event, pane) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  pointers.set(event.pointerId, event);
  const other = [...pointers.values()].find((each) => each !== event);
  const apart = (finger) => Math.hypot(finger.clientX - other.clientX, finger.clientY - other.clientY) || 1;
  const [from, to] = [before, event].map((each) => within(pane, each));
  if (other) zoom(apart(event) / apart(before), within(pane, other));
  else pan(to[0] - from[0], to[1] - from[1]);
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, (event) => pointers.delete(event.pointerId));

for (const [id, act] of [["zoom-in", zoomIn], ["zoom-out", zoomOut], ["zoom-fit", fit]]) $(id).onclick = () => act();
