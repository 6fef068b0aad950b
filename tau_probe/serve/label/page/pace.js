// An answer counts only for a picture that somebody has had time to see.
const TIME_TO_SEE = 350; // ms; choosing among keys takes a person longer than this
const BOUNCE = 200; // ms; a press this soon after another is the same one

let shownAt = Infinity, pressedAt = -Infinity, timer;

export function hidden() {
  shownAt = Infinity;
  clearTimeout(timer);
  document.body.classList.add("unseen");
}

export function shown() {
  shownAt = performance.now();
  timer = setTimeout(() => document.body.classList.remove("unseen"), TIME_TO_SEE);
}

// Call it at a press. What it returns says, then or later, whether the press is for what is shown.
export function pressed() {
  const now = performance.now(), picture = shownAt;
  const isDeliberate = now - shownAt >= TIME_TO_SEE && now - pressedAt >= BOUNCE;
  pressedAt = now;
  return () => isDeliberate && picture === shownAt;
}
