"""The dashboard as an ASGI application. Pages are imported lazily, to keep start-up fast."""

from typing import Final

import streamlit as st
from streamlit.web.bootstrap import load_config_options

from cachewatch_dashboard.context import DashboardContext
lazy from cachewatch_dashboard.layout import render_dashboard

# These override the user's Streamlit settings, which are meant for their other apps.
_STREAMLIT_OPTIONS: Final = {
    "browser.gatherUsageStats": False,
    "client.disableDataExport": False,
    "client.showErrorDetails": "none",
    "client.showErrorLinks": False,
    "client.toolbarMode": "minimal",
    "global.developmentMode": False,
    "logger.level": "warning",  # Also sets Uvicorn's level, which logs every URL at "info".
    "runner.postScriptGC": False,  # A full collection after each render would pause ingest.
    "server.baseUrlPath": "",
    "server.enableAgentApi": False,
    "server.enableStaticServing": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": 1,
    "theme.baseFontSize": 15,
    "theme.baseRadius": "8px",
    "theme.codeFont": "monospace",
    "theme.codeFontSize": "13px",
    "theme.font": "sans-serif",
    "theme.headingFont": "sans-serif",
    "theme.showWidgetBorder": True,
    "theme.light.primaryColor": "#44506b",
    "theme.light.backgroundColor": "#f7f8fa",
    "theme.light.secondaryBackgroundColor": "#ffffff",
    "theme.light.textColor": "#1b2230",
    "theme.light.borderColor": "#dfe3ea",
    "theme.light.codeBackgroundColor": "#f1f3f7",
    "theme.dark.primaryColor": "#66759a",
    "theme.dark.backgroundColor": "#0f131a",
    "theme.dark.secondaryBackgroundColor": "#181d27",
    "theme.dark.textColor": "#e6e9ef",
    "theme.dark.borderColor": "#2b3342",
    "theme.dark.codeBackgroundColor": "#0f131a",
}


def build_dashboard_app(context: DashboardContext) -> st.App:
    def run_script() -> None:
        render_dashboard(context)

    app = st.App(run_script, on_script_error=_render_script_error)
    load_config_options(_STREAMLIT_OPTIONS)
    return app


def _render_script_error(_: Exception) -> bool:
    st.error("This page failed to render. The server's log has the error. Reload to try again.")
    return True
