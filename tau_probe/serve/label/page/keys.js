// The keyboard, and the box in which a class is named. A word that is typed is never a run of keys.
import { $ } from "./dom.js";
import { findClass, model } from "./model.js";
import * as pace from "./pace.js";
import * as zoom from "./zoom.js";

const WORD_GAP = 400; // ms; a letter waits this long to see whether it begins a word
const ZOOM_KEYS = new Map([["+", zoom.zoomIn], ["=", zoom.zoomIn], ["-", zoom.zoomOut]]);
const isLetter = (key) => /^\p{L}$/u.test(key);
const buttonFor = (key) => [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);

// `run(action, value, isMeant)` and `press(button, isMeant)` are main.js's.
export function listen(run, press) {
  let held = null; // a letter that waits

  function release() {
    const was = held;
    clearTimeout(was?.timer);
    was?.target.classList.remove("held");
    held = null;
    return was;
  }

  function fire() {
    const was = release();
    if (was) press(was.target, was.isMeant);
  }

  function onKey(typed) {
    const key = typed.toLowerCase(), target = buttonFor(key);
    if (held && key === "escape") return release();
    if (held && /^[\p{L} _-]$/u.test(key) && key !== held.typed.toLowerCase()) return begin(release().typed + typed);
    fire();
    if (key === "n") return begin("");
    if (key === "escape" && zoom.isZoomed()) return zoom.fit();
    if (target && isLetter(key)) {
      target.classList.add("held");
      held = { typed, target, isMeant: pace.pressed(), timer: setTimeout(fire, WORD_GAP) };
    } else if (target) press(target, pace.pressed());
    else if (isLetter(key)) begin(typed);
    else if (ZOOM_KEYS.has(key)) ZOOM_KEYS.get(key)();
    else if (key === "escape") run("leave");
    else if (key === "arrowleft" && model.view === "question") run("revisit", 0);
    else return "ignored";
  }

  document.onkeydown = (event) => {
    if (event.target === $("name")) return onNameKey(event);
    if (!model.state || $("renaming").open || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    if (["Shift", "CapsLock"].includes(event.key)) return;
    if (["Enter", " "].includes(event.key) && event.target.tagName === "BUTTON") return; // It presses that button.
    if (onKey(event.key) !== "ignored") event.preventDefault();
  };

  function onNameKey(event) {
    if (event.key === "Escape") end();
    if (event.key === "Enter" && event.shiftKey) submit(event, true);
  }

  async function submit(event, alsoGive = false) {
    event.preventDefault();
    const name = $("name").value.trim(), isGiven = alsoGive || Boolean(findClass(name)), isMeant = pace.pressed();
    // Before the first label, more names are likely to follow.
    if (isGiven || !name || model.state.labels) end();
    else begin("");
    if (!name) return;
    const isDone = await (isGiven ? run("give", name, isMeant) : run("addClass", name));
    if (!isDone && !$("name").value) begin(name);
  }

  $("name-form").onsubmit = submit;
  $("name").oninput = $("name").onfocus = $("name").onblur = drawHint;
}

function begin(text) {
  $("name").value = text;
  $("name").focus();
  drawHint();
}

function end() {
  $("name").value = "";
  $("name").blur();
}

function drawHint() {
  const name = $("name").value.trim();
  let hint = "Type a name. Esc goes back to the keys.";
  if (name) hint = findClass(name) ? `Enter gives the class ${findClass(name)}.` : "Enter adds this class. Shift+Enter gives it too.";
  $("hint").textContent = document.activeElement === $("name") ? hint : "";
}
