// Keeping the end of a growing page in view, unless the reader has scrolled away from it.

const WHEEL_MILLISECONDS = 300; // A turn of the wheel takes a while to move the page.
const NEAR_PIXELS = 120; // The end moves on while the reader scrolls back to it.

let follows = true;
let lastTop = 0;
let wheeledUpAt = -Infinity;

const onWheel = (event) => (wheeledUpAt = event.deltaY < 0 ? event.timeStamp : -Infinity);
addEventListener("wheel", onWheel, { passive: true });

/** Makes a change to the page. */
export function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = document.documentElement;
  const distance = scrollHeight - scrollTop - clientHeight;
  if (performance.now() - wheeledUpAt < WHEEL_MILLISECONDS) follows = false;
  else if (distance < 2) follows = true;
  else if (scrollTop < lastTop) follows = false;
  else if (scrollTop > lastTop) follows = distance < NEAR_PIXELS;
  lastTop = scrollTop;
  change();
  if (follows) scrollToEnd();
}

export function scrollToEnd() {
  scrollTo(0, document.documentElement.scrollHeight);
  follows = true;
  lastTop = document.documentElement.scrollTop;
}
