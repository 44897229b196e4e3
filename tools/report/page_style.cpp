#include "tools/report/page.hpp"

namespace regroup::report {

const std::string_view page_style = R"css(
:root {
  color-scheme: light dark;
  --page: #f5f6f8; --card: #fff; --ink: #1b2330; --soft: #5d6879; --rule: #e1e5eb;
  --line: #2563c9; --steps: #cfe0f9; --standby: #c3cad5; --marked: #8b6fd0;
  --fault: #d1303d; --recovery: #e8960c; --label: 200px;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #11151c; --card: #1a202a; --ink: #e6eaf0; --soft: #9aa5b5; --rule: #2c3543;
    --line: #6ea4f5; --steps: #27426b; --standby: #4b5668; --fault: #e9505c;
  }
}
* { box-sizing: border-box; print-color-adjust: exact; }
body {
  margin: 0 auto; padding: 24px 28px 40px; max-width: 1280px; background: var(--page);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums;
}
h1 { margin: 0; font-size: 22px; overflow-wrap: anywhere; }
h1 span, small, dt, footer, .soft { color: var(--soft); font-weight: 400; }
h2 { margin: 24px 0 8px; font-size: 16px; }
h3 { margin: 0 0 8px; font-size: 15px; }
p { margin: 2px 0; overflow-wrap: anywhere; }
footer { margin-top: 24px; font-size: 12px; }
.card { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 14px 18px; }

.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 10px; margin: 14px 0 10px; }
.tiles .card { padding: 10px 16px; }
.tiles b { display: block; font-size: 22px; line-height: 1.25; }

.scroll { overflow-x: auto; }
.timeline { position: relative; min-width: 760px; margin-right: 12px; }
.row { display: grid; grid-template-columns: var(--label) 1fr; }
.label { padding-right: 12px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; font-size: 13px; }
.plot { position: relative; min-width: 0; }
.plot > * { position: absolute; }
.pins .plot { height: 26px; }
.pin {
  display: inline-block; min-width: 20px; padding: 0 4px; border-radius: 10px; background: var(--fault);
  color: #fff; font: 600 12px/20px system-ui, sans-serif; text-align: center; text-decoration: none;
}
.pins .pin { transform: translateX(-50%); }
.rules { position: absolute; inset: 20px 0 40px var(--label); pointer-events: none; }
.rules i { position: absolute; height: 100%; border-left: 1px dashed var(--fault); opacity: .55; }
.chart { margin-bottom: 14px; }
.chart .label { padding-right: 62px; }
.chart .label small { display: block; }
.chart .plot { height: 96px; border: solid var(--rule); border-width: 1px 0; }
.chart.low .plot { height: 44px; }
.chart svg { width: 100%; height: 100%; overflow: visible; }
.chart path { fill: none; stroke: var(--line); stroke-width: 1.5; stroke-linejoin: round; stroke-linecap: round; vector-effect: non-scaling-stroke; }
.chart .band { fill: var(--line); opacity: .14; stroke: none; }
.chart .dots { stroke-width: 5; }
.chart .bad { stroke: var(--fault); stroke-width: 5; }
.chart .top, .chart .bottom { right: calc(100% + 8px); font-size: 11px; white-space: nowrap; }
.chart .top { top: -4px; }
.chart .bottom { bottom: -4px; }
.lane { margin-bottom: 4px; }
.lane .label { line-height: 22px; }
.lane .plot > * { height: 22px; min-width: 3px; overflow: hidden; white-space: nowrap; font: 11px/22px system-ui, sans-serif; text-indent: 12px; }
.lane .plot .life { top: 10px; height: 2px; background: var(--rule); }
.lane .plot .marked { top: 16px; height: 6px; min-width: 1px; }
.lane .plot .fault { width: 16px; margin-left: -8px; overflow: visible; color: var(--fault); font: 700 22px/21px system-ui, sans-serif; text-align: center; text-indent: 0; text-decoration: none; }
.steps { background: var(--steps); border-radius: 3px; }
.recovery { background: var(--recovery); }
.discarded { background: repeating-linear-gradient(135deg, var(--fault) 0 1px, transparent 1px 5px); }
.standby { background: repeating-linear-gradient(90deg, var(--standby) 0 4px, transparent 4px 7px) center / 100% 6px no-repeat; }
.marked { background: var(--marked); }
.axis { margin-top: 8px; color: var(--soft); }
.axis .label, .axis .plot > * { padding-top: 4px; font-size: 11px; }
.axis .plot { height: 38px; border-top: 1px solid var(--rule); }
.axis .plot > * { transform: translateX(-50%); text-align: center; white-space: nowrap; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin-top: 6px; color: var(--soft); font-size: 12px; }
.legend i { display: inline-block; width: 12px; height: 12px; margin-right: 5px; border-radius: 2px; vertical-align: -2px; }
.legend b { color: var(--fault); }

.incidents { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); gap: 10px; }
.incidents .card { min-width: 0; }
.incidents .card:target { border-color: var(--fault); }
.incidents .pin { margin-right: 8px; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 1px 14px; margin: 0; }
dd { margin: 0; overflow-wrap: anywhere; }
.phases { display: flex; gap: 1px; height: 8px; margin-top: 12px; }
.phases i { min-width: 2px; }
.detect { background: #d1495b; } .stop { background: #8d99ae; } .agree { background: #e8960c; }
.rebuild { background: #8b6fd0; } .repair { background: #2a9d8f; } .resume, .save { background: #3d7edb; }
summary { margin-top: 8px; cursor: pointer; color: var(--soft); }
pre { margin: 6px 0 0; overflow-x: auto; font-size: 12px; }
)css";

}  // namespace regroup::report
